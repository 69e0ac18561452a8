# A model-written reading of the registry entry NCT06029270. No clinician has checked it.
title: Relatlimab in nasopharyngeal cancer, first registration
include:
  - name: disease
    all_of:
      - {tumour: head and neck}
      - {condition: C11}
      - any_of:
          - {condition: metastases}
          - {all_of: [{disease_status: recurrent}, {manual: No curative treatment is possible}]}
  - {name: EBV, manual: The tumour or the plasma is positive for Epstein-Barr virus}  # a chart could answer
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - name: brain
    any_of:
      - {not: {condition: [brain_metastases, C79.49]}}
      - {manual: They are treated and stable}
  - {name: adult, age: {min: 18}}
  - {name: ECOG, observation: ecog, max: 2, within_days: 28}
  - name: pregnancy test
    any_of:
      - {sex: male}
      - {observation: pregnancy_test, result: negative, within_days: 14}
      - {manual: She cannot bear children}
  - {name: neutrophils, observation: ANC, min: 1500, unit: cells/mm3, within_days: 28}
  - {name: platelets, observation: platelets, min: 100000, unit: cells/mm3, within_days: 28}
  - {name: haemoglobin, observation: hemoglobin, min: 8, unit: g/dL, within_days: 28}
  - name: bilirubin
    any_of:
      - {observation: bilirubin, max: 1.5, unit: ULN, within_days: 28}
      - {observation: direct_bilirubin, max: 1, unit: ULN, within_days: 28}
      - all_of:
          - {condition: E80.4}
          - {observation: bilirubin, max: 3, unit: ULN, within_days: 28}
  - name: ALT
    any_of:
      - {observation: alt, max: 3, unit: ULN, within_days: 28}
      - all_of:
          - {condition: liver_metastases}
          - {observation: alt, max: 5, unit: ULN, within_days: 28}
  - name: kidneys
    any_of:
      - {observation: creatinine, max: 1.5, unit: ULN, within_days: 28}
      - {observation: creatinine_clearance, min: 30, unit: mL/min, within_days: 28}
  - {name: calcium, observation: corrected_calcium, max: 1.5, unit: ULN, within_days: 28}
  - {name: untreated, lines_of_therapy: {max: 0}}
  - name: no earlier ICI
    any_of:
      - {not: {medication: ici}}
      - {manual: It was adjuvant or neoadjuvant}
  - {name: interval, manual: Over 6 months from curative treatment to recurrence}  # a chart could answer
  - {name: toxicity, manual: Earlier toxicities have resolved}
exclude:
  - name: radiotherapy
    all_of:
      - {procedure: radiotherapy, within_days: 30}
      - {manual: It was palliative}
  - name: major surgery
    all_of:
      - {procedure: surgery, within_days: 30}
      - {manual: The surgery was major}
  - name: angina
    all_of:
      - {condition: unstable_angina, within_days: 183}
      - {manual: It needed admission}
  - {name: infarction, condition: myocardial_infarction, within_days: 183}
  - name: heart failure
    all_of:
      - {condition: heart_failure, active: true}
      - {manual: It is of NYHA class III or IV}
  - {name: myocarditis, condition: myocarditis}
  - {name: active infection, manual: An infection that needs intravenous drugs}  # a chart could answer
  - name: pneumonitis
    any_of:
      - {condition: [J84.11, J70.2, J70.3, J70.4]}
      - all_of:
          - {condition: [interstitial_lung_disease, pneumonitis]}
          - {medication: [corticosteroid, immunosuppressant]}
          - {manual: The treatment was for the lung disease}
  - name: tuberculosis
    all_of:
      - {infection: tuberculosis}
      - {manual: It was resistant or was treated within 2 years}
  - name: transplant
    any_of:
      - {condition: transplant}
      - {procedure: transplant}
  - name: immunosuppression
    any_of:
      - {medication: corticosteroid, daily_dose: {above: 10}, within_days: 14}
      - {medication: immunosuppressant, within_days: 14}
  - name: treated autoimmune disease
    all_of:
      - {condition: [autoimmune_disease, inflammatory_bowel_disease]}
      - {medication: [corticosteroid, immunosuppressant], within_days: 730}
      - {manual: The treatment was for this disease and not a replacement}
  - {name: live vaccine, vaccine: live, within_days: 30}
  - {name: allergy, allergy: [cisplatin, carboplatin, gemcitabine], severe: true}
  - name: antibody reaction
    all_of:
      - {allergy: [ici, "text:mab"], severe: true}
      - {manual: It was of grade 4}
