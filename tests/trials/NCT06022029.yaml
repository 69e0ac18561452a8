# A model-written reading of the registry entry NCT06022029. No clinician has checked it.
title: ONM-501 with cemiplimab
include:
  - {name: consent, manual: Gives informed consent}
  - {name: adult, age: {min: 18}}
  - name: disease
    all_of:
      - {condition: C00-C88}
      - {disease_status: progressing}
      - {manual: It is advanced and has no standard treatment}
  - {name: lesion, manual: An injectable and measurable lesion}
  - name: hepatitis
    any_of:
      - {not: {infection: [hepatitis_b, hepatitis_c]}}
      - {manual: Liver function is adequate}
  - name: HIV
    any_of:
      - {not: {infection: hiv}}
      - all_of:
          - {observation: "loinc:20447-9", below: 400, unit: copies/mL}
          - {observation: cd4, min: 350, unit: /uL}
          - {manual: Has had antiretrovirals for 4 weeks}  # a chart could answer
  - {name: marrow, manual: Adequate marrow function}
  - {name: liver, manual: Adequate liver function}
exclude:
  - name: another cancer
    all_of:
      - {another_cancer: true, except: non-melanoma skin, within_days: 730}
      - {manual: It is not a cured superficial bladder cancer}
  - name: major surgery
    all_of:
      - {procedure: surgery, within_days: 28}
      - {manual: The surgery was major}
  - name: CNS disease
    any_of:
      - all_of:
          - {condition: brain_metastases}
          - {manual: They are untreated or in the posterior fossa}
      - {condition: [C79.32, C79.49]}
  - {name: QTc, observation: qtc, above: 470, unit: ms, within_days: 28}
  - name: pregnant or nursing
    any_of:
      - {condition: pregnancy, active: true, within_days: 300}
      - {observation: pregnancy_test, result: positive, known: true, within_days: 300}
      - {condition: Z39.1, within_days: 365}
  - {name: contraception, manual: Agrees to contraception}
  - {name: hypertension, manual: Poorly controlled hypertension (the registry cuts off the limit)}
  - {name: study drug, manual: An investigational treatment within 4 weeks}  # a chart could answer
  - {name: cardiovascular event, condition: [myocardial_infarction, unstable_angina, stroke_or_tia], within_days: 183}
  - {name: allergy, allergy: "text:onm-501"}
  - {name: active infection, manual: An infection that needs systemic treatment}  # a chart could answer
  - {name: another trial, manual: Takes part in another trial}
  - {name: cemiplimab allergy, allergy: cemiplimab}
  - name: autoimmune disease
    all_of:
      - {condition: [autoimmune_disease, inflammatory_bowel_disease]}
      - {manual: It is active or recent}
  - {name: steroids, medication: corticosteroid, daily_dose: {above: 0}}
