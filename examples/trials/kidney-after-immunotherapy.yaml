# An invented trial, shaped like those of later lines. every-key.yaml shows each key.
title: Kidney cancer after immunotherapy
include:
  - {name: adult, age: {min: 18}}
  - {name: kidney cancer, tumour: renal}
  - {name: metastatic, stage: {min: IV}}
  - {name: earlier PD-1, medication: [pd1, pdl1]}
  - {name: one or two lines, lines_of_therapy: {min: 1, max: 2}}
  - {name: progressing, disease_status: progressing, within_days: 90}
  - {name: calcium, observation: corrected_calcium, max: 11.5, unit: mg/dL, within_days: 28}
  - {name: INR, observation: inr, max: 1.5, within_days: 28}
  - {name: clear cell, manual: The pathology report shows a clear cell component}
exclude:
  - {name: washout, medication: anticancer, within_days: 14}
  - {name: recent infarction or stroke, condition: [myocardial_infarction, stroke_or_tia], within_days: 183}
  - {name: urine protein, observation: "loinc:2889-4", above: 1, unit: g/(24.h), known: true, within_days: 90}
  - {name: live vaccine, vaccine: live, within_days: 30}
  - {name: severe allergy, allergy: [ici, vegf_tki], severe: true}
