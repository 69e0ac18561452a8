# An invented trial, shaped like those of two checkpoint inhibitors. every-key.yaml shows each key.
title: Advanced melanoma
regimen: [nivolumab, ipilimumab]
include:
  - {name: adult, age: {min: 18}}
  - {name: melanoma, tumour: melanoma}
  - {name: metastatic, stage: {min: IV}}
  - {name: at most one line, lines_of_therapy: {max: 1}}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: kidneys, observation: egfr, min: 40, within_days: 28}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
exclude:
  - {name: brain metastases, condition: brain_metastases}
  - {name: anti-CTLA-4, medication: ctla4}
  - {name: autoimmune disease, condition: [systemic_autoimmunity, inflammatory_bowel_disease], active: true}
  - {name: immunosuppressant, medication: immunosuppressant, within_days: 14}
  - {name: recent radiotherapy, procedure: radiotherapy, within_days: 14}
  - name: major surgery
    all_of:  # Only a patient who has had an operation is held for a person to judge.
      - {procedure: surgery, within_days: 28}
      - {manual: The surgery was major}
