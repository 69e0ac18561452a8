# A model-written reading of the registry entry NCT06211036. No clinician has checked it.
title: Tarlatamab and durvalumab in small-cell lung cancer
include:
  - {name: consent, manual: Gives informed consent}
  - {name: adult, age: {min: 18}}
  - name: induction
    all_of:
      - {medication: [carboplatin, cisplatin]}
      - {medication: etoposide}
      - {medication: durvalumab}
      - {lines_of_therapy: {max: 1}}
      - {disease_status: [stable, responding, no evidence]}
  - {name: cycles, manual: Had 3 or 4 cycles}  # a chart could answer
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: life expectancy, manual: Expected to live 12 weeks}
  - {name: toxicity, manual: Earlier toxicities have resolved}
  - {name: organ function, manual: Adequate organ function (the registry gives no limits)}
  - name: disease
    all_of:
      - {tumour: small-cell lung}
      - any_of:
          - {stage: {min: IV}}
          - {all_of: [{stage: {min: II}}, {manual: It is too large to irradiate}]}
exclude:
  - name: CNS disease
    any_of:
      - all_of:
          - {condition: brain_metastases}
          - {manual: They cause symptoms}
      - {condition: [C79.32, C79.49]}
  - name: immune toxicity
    all_of:
      - {condition: [immune_toxicity, drug_induced_injury]}
      - {manual: It was severe and came from immunotherapy}
  - {name: another cancer, another_cancer: true, except: non-melanoma skin, within_days: 730}
  - {name: autoimmune disease, condition: [autoimmune_disease, inflammatory_bowel_disease]}
  - name: heart
    any_of:
      - {condition: myocardial_infarction, within_days: 183}
      - all_of:
          - {condition: heart_failure}
          - {manual: It was above NYHA class II within 6 months}
  - {name: arterial thrombosis, condition: [I63, G45, I74], within_days: 183}
  - name: lung disease
    any_of:
      - {condition: interstitial_lung_disease}
      - {condition: pneumonitis, active: true}
  - {name: transplant, condition: solid_organ_transplant}
  - name: major surgery
    all_of:
      - {procedure: surgery, within_days: 28}
      - {manual: The surgery was major}
  - name: viruses
    all_of:
      - {infection: [hiv, hepatitis_b, hepatitis_c]}
      - {manual: Treatment has not suppressed it}
  - name: immunosuppression
    any_of:
      - {medication: corticosteroid, daily_dose: {above: 0}, within_days: 14}
      - {medication: immunosuppressant, within_days: 14}
  - {name: allergy, allergy: [ici, "text:mab", carboplatin, cisplatin, oxaliplatin, etoposide]}
  - {name: active infection, manual: Signs of infection within 7 days}
  - {name: treated infection, manual: An infection that needs parenteral antibiotics}  # a chart could answer
  - {name: live vaccine, vaccine: live, within_days: 28}
  - {name: DLL3, medication: [tarlatamab, "text:rovalpituzumab"]}
  - name: other therapy
    all_of:
      - {medication: anticancer, active: true}
      - {manual: It is neither the induction nor adjuvant hormonal therapy}
  - {name: study drug, manual: An investigational treatment within 28 days}  # a chart could answer
  - name: chest radiotherapy
    all_of:
      - {procedure: chest_radiotherapy}
      - {manual: It was consolidative}
  - {name: contraception, manual: Agrees to contraception}
  - {name: nursing, condition: Z39.1, within_days: 365}
  - {name: family plans, manual: Plans a pregnancy or donation}
  - {name: pregnant, observation: pregnancy_test, result: positive, known: true, within_days: 28}
  - {name: sensitivity, allergy: [tarlatamab, durvalumab]}
  - {name: other illness, manual: Anything that would put the patient at risk}
  - {name: compliance, manual: Cannot attend the visits}
