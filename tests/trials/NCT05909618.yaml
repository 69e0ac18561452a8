# A model-written reading of the registry entry NCT05909618. No clinician has checked it.
title: Crizanlizumab and nivolumab, melanoma cohort
include:
  - {name: adult, age: {min: 18}}
  - {name: life expectancy, manual: Expected to live 3 months}
  - name: disease
    all_of:
      - {tumour: melanoma}
      - {condition: brain_metastases}
      - {manual: They are new or progressing}
  - name: immunotherapy
    all_of:
      - {medication: pd1}
      - {manual: It was one line}  # a chart could answer
  - {name: resistant, disease_status: progressing}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - {name: steroids, medication: corticosteroid, daily_dose: {max: 10}}
  - {name: stable, manual: Has no neurological deficit}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: organ function, manual: Adequate organ function (the registry gives no limits)}
  - {name: contraception, manual: Agrees to contraception}
  - {name: consent, manual: Gives informed consent}
exclude:
  - name: steroids for the brain
    all_of:
      - {medication: corticosteroid, daily_dose: {above: 10}}
      - {manual: They are for brain symptoms}
  - {name: meninges, condition: [C79.32, C79.49]}
  - name: toxicity
    all_of:
      - {condition: [immune_toxicity, drug_induced_injury]}
      - {medication: pd1}
      - {manual: It threatened life}
  - name: treated autoimmune disease
    all_of:
      - {condition: [autoimmune_disease, inflammatory_bowel_disease]}
      - {medication: [corticosteroid, immunosuppressant], within_days: 730}
      - {manual: The treatment was for this disease and not a replacement}
  - {name: P-selectin inhibitor, medication: ["text:crizanlizumab", "text:adakveo", "text:inclacumab"]}
  - {name: brain haemorrhage, condition: [I60-I62, I69.0, I69.1, I69.2]}
  - name: stem cells
    all_of:
      - {condition: stem_cell_transplant}
      - {manual: They were allogeneic}
  - {name: MRI, manual: Cannot have an MRI}
  - {name: other illness, manual: Another severe illness}
  - name: pregnant or nursing
    any_of:
      - {condition: pregnancy, active: true, within_days: 300}
      - {observation: pregnancy_test, result: positive, known: true, within_days: 300}
      - {condition: Z39.1, within_days: 365}
  - {name: study drug, manual: An investigational treatment within 21 days}  # a chart could answer
  - {name: label, manual: A contraindication to nivolumab}
