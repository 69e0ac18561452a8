# A model-written reading of the registry entry NCT06581406. No clinician has checked it.
title: RP2 and nivolumab in uveal melanoma
include:
  - {name: adult, age: {min: 18}}
  - name: disease
    all_of:
      - {tumour: eye}
      - {histology: melanoma}
      - {stage: {min: IV}}
  - {name: lesion, manual: An unresectable lesion that can be measured and injected}
  - {name: biopsy, manual: Agrees to biopsies}
  - {name: LDH, observation: ldh, max: 2, unit: ULN, within_days: 28}
  - {name: organ function, manual: Adequate organ function (the registry gives no limits)}
  - name: clotting
    all_of:
      - any_of:
          - {observation: prothrombin_time, max: 1.5, unit: ULN, within_days: 28}
          - {observation: "loinc:6301-6", max: 1.3, within_days: 28}
      - {observation: aptt, max: 1.5, unit: ULN, within_days: 28}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: life expectancy, manual: Expected to live 6 months}
exclude:
  - name: earlier ICI
    all_of:
      - {medication: ici}
      - {manual: It came after this diagnosis}  # a chart could answer
  - {name: viruses, infection: [hiv, hepatitis_b, hepatitis_c]}
  - {name: active infection, manual: Another uncontrolled infection}
  - name: herpes
    all_of:
      - {condition: [B00, A60]}
      - {manual: It is significant or had complications}
  - {name: CNS disease, condition: [brain_metastases, C79.4]}
  - name: major surgery
    all_of:
      - {procedure: surgery, within_days: 14}
      - {manual: The surgery was major}
  - {name: bleeding, manual: An unacceptable risk from injections}
  - name: autoimmune disease
    all_of:
      - {condition: [autoimmune_disease, inflammatory_bowel_disease], active: true}
      - {manual: It needs systemic treatment}
  - {name: oncolytic virus, medication: [talimogene, "text:repvec"]}
  - {name: antivirals, medication: ["text:acyclovir", "text:aciclovir", "text:famciclovir", "text:ganciclovir"], active: true}
  - name: washout
    any_of:
      - {medication: anticancer, within_days: 14}
      - {procedure: radiotherapy, within_days: 14}
  - {name: study drug, manual: An investigational treatment within 4 weeks}  # a chart could answer
  - name: steroids
    all_of:
      - {medication: corticosteroid, daily_dose: {above: 10}, within_days: 14}
      - {manual: It is not a replacement dose}
