# No real trial: it shows each key once, to copy from. docs/prescreening.md gives their limits.
title: Every key
regimen: [pembrolizumab]  # Risks are for a start of these drugs. Without a regimen, no model runs.
include:
  - {name: age, age: {min: 18, below: 76}}  # completed years
  - {name: sex, sex: [female, male]}
  - {name: tumour, tumour: non-small-cell lung}
  - {name: histology, not: {histology: squamous}}
  - {name: stage, stage: {min: IIIB, max: IV}}
  - {name: lines, lines_of_therapy: {max: 1}}
  - {name: course, disease_status: [progressing, stable, responding, no evidence, recurrent], within_days: 90}
  - {name: variant, variant: KRAS, change: G12C}
  - {name: named test, observation: ALT, max: 2.5, unit: ULN, within_days: 28}  # multiples of the upper limit
  - {name: coded test, observation: ["loinc:2857-1", "urn:our-lab|PSA"], max: 4, unit: ng/mL}  # or snomed:CODE
  - {name: risk, risk: ici-pneumonitis-1y, max: 20%}
  - {name: consent, manual: The patient can give consent}
exclude:
  - {name: worded test, observation: hbsag, result: positive, known: true}  # or negative, a code, a whole wording
  - {name: other cancer, another_cancer: true, except: non-melanoma skin, within_days: 1095}
  - {name: diagnosis, condition: [copd, J84.1, I20-I25, "snomed:13645005", "icd9:496"], within_days: 365}
  - {name: other system, condition: ["http://hl7.org/fhir/sid/icd-10|E14", "urn:our-list|X1"], active: true}
  - {name: infection, infection: [hiv, hepatitis_b, hepatitis_c, tuberculosis], active: true}
  - {name: washout, medication: [anticancer, Keytruda], within_days: 28}
  - {name: taken now, medication: ["text:metformin", "rxnorm:6809", "atc:A10BA02"], active: true}
  - {name: steroids, medication: corticosteroid, daily_dose: {above: 10}, within_days: 7}
  - {name: procedure, procedure: [chest_radiotherapy, "text:lobectomy", "cpt:32480", "icd10:0BT"]}  # or snomed:CODE
  - {name: allergy, allergy: ici, severe: true}  # drugs, written as for medication
  - {name: vaccine, vaccine: live, within_days: 30}  # or any
  - name: major treatment
    all_of:
      - any_of: [{procedure: surgery, within_days: 28}, {procedure: radiotherapy, within_days: 14}]
      - {manual: The treatment was major}
select: {lowest_risk: ici-death-1y, share: 0.5}
