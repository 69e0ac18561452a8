# An invented trial, shaped like those of first-line immunotherapy. every-key.yaml shows each key.
title: First-line lung cancer
regimen: [pembrolizumab]
include:
  - {name: adult, age: {min: 18}}
  - {name: lung cancer, tumour: non-small-cell lung}
  - {name: not squamous, not: {histology: squamous}}
  - {name: advanced, stage: {min: IIIB}}
  - {name: untreated, lines_of_therapy: {max: 0}}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: neutrophils, observation: ANC, min: 1500, unit: /uL, within_days: 28}
  - name: kidneys
    any_of:
      - {observation: creatinine, max: 1.5, unit: ULN, within_days: 28}
      - {observation: creatinine_clearance, min: 50, unit: mL/min, within_days: 28}
  - name: liver
    any_of:
      - {observation: alt, max: 2.5, unit: ULN, within_days: 28}
      - all_of:
          - {condition: liver_metastases}
          - {observation: alt, max: 5, unit: ULN, within_days: 28}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - {name: drivers tested, manual: "EGFR and ALK have been tested, here or elsewhere"}
exclude:
  # Without `known`, a patient with no result in this hospital's record would be unknown.
  - {name: driver variant, variant: [EGFR, ALK], known: true}
  - {name: earlier ICI, medication: ici}
  - {name: high-dose steroids, medication: corticosteroid, daily_dose: {above: 10}, within_days: 7}
  - {name: viral infection, infection: [hiv, hepatitis_b, hepatitis_c], active: true}
  - {name: other cancer, another_cancer: true, except: non-melanoma skin, within_days: 1095}
  - {name: interstitial lung disease, condition: interstitial_lung_disease}
