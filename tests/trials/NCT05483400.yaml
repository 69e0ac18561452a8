# A model-written reading of the registry entry NCT05483400. No clinician has checked it.
title: Atezolizumab and tiragolumab, head and neck cohort
include:
  - {name: biopsy, manual: A lesion can be biopsied safely}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - {name: imaging study, manual: Joins the imaging study}
  - {name: consent, manual: Gives informed consent}
  - {name: adult, age: {min: 18}}
  - {name: life expectancy, manual: Expected to live 12 weeks}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - name: marrow and kidneys
    all_of:
      - {observation: hemoglobin, min: 9, unit: g/dL, within_days: 28}
      - {observation: platelets, min: 100, unit: 10^9/L, within_days: 28}
      - any_of:
          - {observation: creatinine, max: 1.5, unit: ULN, within_days: 28}
          - {observation: egfr, above: 30, within_days: 28}
  - name: bilirubin
    any_of:
      - {observation: bilirubin, max: 1.5, unit: ULN, within_days: 28}
      - all_of:
          - {condition: [liver_metastases, liver_cancer]}
          - {observation: bilirubin, max: 3, unit: ULN, within_days: 28}
      - all_of:
          - {condition: E80.4}
          - {manual: Bilirubin is at its baseline}
  - name: AST
    any_of:
      - {observation: ast, max: 2.5, unit: ULN, within_days: 28}
      - all_of:
          - {condition: [liver_metastases, liver_cancer]}
          - {observation: ast, max: 5, unit: ULN, within_days: 28}
  - name: ALT
    any_of:
      - {observation: alt, max: 2.5, unit: ULN, within_days: 28}
      - all_of:
          - {condition: [liver_metastases, liver_cancer]}
          - {observation: alt, max: 5, unit: ULN, within_days: 28}
  - name: ALP
    any_of:
      - {observation: alp, max: 2.5, unit: ULN, within_days: 28}
      - all_of:
          - {condition: [liver_metastases, liver_cancer, bone_metastases]}
          - {observation: alp, max: 5, unit: ULN, within_days: 28}
  - {name: compliance, manual: Can follow the protocol}
  - {name: contraception, manual: Agrees to contraception}
  - name: disease
    all_of:
      - {tumour: head and neck}
      - {histology: squamous}
  - {name: extent, manual: T2 to T4a or node-positive; unrelated to HPV; resectable}  # a chart could answer
  - {name: no metastases, not: {condition: metastases}}
  - name: no neck radiotherapy
    any_of:
      - {not: {procedure: radiotherapy}}
      - {manual: The radiotherapy was not to the head or neck}  # a chart could answer
exclude:
  - {name: active infection, manual: Signs of infection within 2 weeks}
  - {name: earlier ICI, medication: ici}
  - {name: allergy, allergy: [ici, "text:mab"], severe: true}
  - {name: other illness, manual: Any other contraindication}
  - name: pregnant or nursing
    any_of:
      - {condition: pregnancy, active: true, within_days: 300}
      - {observation: pregnancy_test, result: positive, known: true, within_days: 300}
      - {condition: Z39.1, within_days: 365}
  - name: viruses
    any_of:
      - {infection: hiv}
      - {observation: hbsag, result: positive}
      - {infection: hepatitis_c, active: true}
  - {name: EBV, manual: Active Epstein-Barr virus infection by serology and PCR}  # a chart could answer
  - {name: tuberculosis, infection: tuberculosis, active: true}
  - name: immunostimulant
    all_of:
      - {medication: [aldesleukin, interferon_alfa, peginterferon_alfa, "text:interferon"], within_days: 42}
      - {manual: Five half-lives have not passed}
  - name: immunosuppression
    any_of:
      - {medication: [immunosuppressant, cyclophosphamide, thalidomide], within_days: 14}
      - all_of:
          - {medication: corticosteroid, daily_dose: {above: 0}, within_days: 14}
          - {manual: It is not a replacement dose}
  - {name: CNS disease, condition: [brain_metastases, C79.49]}
