# A model-written reading of the registry entry NCT05215340. No clinician has checked it.
title: Datopotamab deruxtecan and pembrolizumab in lung cancer
include:
  - {name: consent, manual: Gives informed consent}
  - {name: adult, age: {min: 18}}
  - name: disease
    all_of:
      - {tumour: non-small-cell lung}
      - {histology: [non-squamous, adenosquamous]}
  - name: stage
    any_of:
      - {stage: {min: IV}}
      - all_of:
          - {stage: {min: IIIB}}
          - {manual: Neither surgery nor chemoradiation is possible}
  - name: tested for drivers
    any_of:
      - {not: {variant: [EGFR, ALK, ROS1]}}
      - all_of:
          - {variant: [EGFR, ALK, ROS1], known: true}
          - {manual: The variant is not actionable}
  - name: no other driver
    any_of:
      - {not: {variant: [NTRK1, NTRK2, NTRK3, BRAF, RET, MET], known: true}}
      - {manual: The variant is not actionable}
  - {name: tissue, manual: Tumour tissue is available}
  - {name: PD-L1, observation: pd_l1_tps, min: 50}
  - {name: washout, manual: An adequate washout (the registry gives no times)}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - {name: LVEF, observation: lvef, min: 50, within_days: 28}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: life expectancy, manual: Expected to live 3 months}
  - {name: organ function, manual: Adequate organ function (the registry gives no limits)}
exclude:
  - {name: pretreated, lines_of_therapy: {min: 1}}
  - name: same targets
    any_of:
      - {medication: [irinotecan, topotecan, belotecan, sacituzumab, datopotamab, trastuzumab_deruxtecan, "text:deruxtecan"]}
      - {medication: ici}
  - {name: adjuvant interval, manual: Adjuvant therapy ended under 6 months before advanced disease}  # a chart could answer
  - name: CNS disease
    any_of:
      - all_of:
          - {condition: brain_metastases}
          - {manual: They are untreated or unstable}
      - {condition: [C79.32, C79.49, G95.2]}
  - {name: radiotherapy, procedure: radiotherapy, within_days: 28}
  - {name: lung dose, manual: Over 30 Gy to the lung within 6 months}  # a chart could answer
  - name: another cancer
    all_of:
      - {another_cancer: true, except: non-melanoma skin, within_days: 1095}
      - {manual: It is not a low-risk prostate cancer under observation}
  - name: pneumonitis
    any_of:
      - {condition: [interstitial_lung_disease, pneumonitis], active: true}
      - all_of:
          - {condition: [interstitial_lung_disease, pneumonitis]}
          - {medication: corticosteroid}
          - {manual: The steroids were for the lung disease}
  - {name: lung function, manual: Severe pulmonary compromise}
  - name: cardiovascular
    any_of:
      - {observation: qtc, above: 470, unit: ms, within_days: 28}
      - {condition: myocardial_infarction, within_days: 183}
      - {condition: unstable_angina, within_days: 183}
      - {observation: lvef, below: 50, within_days: 28}
      - {observation: systolic, above: 180, within_days: 28}
      - {observation: diastolic, above: 110, within_days: 28}
      - all_of:
          - {condition: heart_failure, active: true}
          - {manual: It is of NYHA class 2 or worse}
  - name: cornea
    all_of:
      - {condition: H16-H18}
      - {manual: It is clinically significant}
  - {name: live vaccine, vaccine: live, within_days: 30}
  - name: treated autoimmune disease
    all_of:
      - {condition: [autoimmune_disease, inflammatory_bowel_disease]}
      - {medication: [corticosteroid, immunosuppressant], within_days: 730}
      - {manual: The treatment was for this disease and not a replacement}
  - name: immunosuppression
    any_of:
      - {condition: immunodeficiency}
      - {medication: corticosteroid, daily_dose: {above: 10}, within_days: 7}
      - {medication: immunosuppressant, within_days: 7}
  - name: HIV
    all_of:
      - {infection: hiv}
      - {manual: It is not well controlled}
  - name: hepatitis
    any_of:
      - {infection: hepatitis_c, active: true}
      - all_of:
          - {infection: hepatitis_b}
          - {manual: It is active or uncontrolled}
  - {name: active infection, manual: An uncontrolled infection that needs intravenous drugs}  # a chart could answer
  - name: transplant
    any_of:
      - {condition: solid_organ_transplant}
      - all_of:
          - {any_of: [{condition: transplant}, {procedure: transplant}]}
          - {manual: The graft was allogeneic}
  - {name: allergy, allergy: [datopotamab, pembrolizumab, "text:polysorbate"], severe: true}
