# A model-written reading of the registry entry NCT04949256. No clinician has checked it.
title: Lenvatinib and pembrolizumab in oesophageal cancer
include:
  - name: disease
    all_of:
      - {tumour: oesophageal}
      - {histology: squamous}
      - {stage: {min: IV}}
  - {name: contraception, manual: Agrees to contraception}
  - name: not pregnant
    not: {any_of: [{condition: pregnancy, active: true, within_days: 300}, {condition: Z39.1, within_days: 365}]}
  - name: blood pressure
    all_of:
      - {observation: systolic, max: 150, within_days: 28}
      - {observation: diastolic, max: 90, within_days: 28}
      - {manual: No change of antihypertensive drugs in a week}  # a chart could answer
  - {name: organ function, manual: Adequate organ function (the registry gives no limits)}
exclude:
  - {name: pretreated, lines_of_therapy: {min: 1}}
  - {name: locally advanced, stage: {min: III, max: III}}
  - {name: adenocarcinoma, histology: adenocarcinoma}
  - {name: invasion, manual: The tumour invades a neighbouring organ}
  - {name: vessels, manual: Imaging shows an encased vessel or cavitation}
  - {name: perforation, manual: Risk of perforation or significant gut bleeding}
  - name: haemoptysis
    all_of:
      - {condition: R04.2, within_days: 21}
      - {manual: It was significant}
  - {name: tumour bleeding, manual: The tumour has bled within 2 weeks}
  - name: effusion
    all_of:
      - {condition: [J90, J91, I31.3, R18], active: true}
      - {manual: It needs frequent drainage}
  - {name: swallowing, manual: Obstruction or a stent or poor oral intake}
  - name: surgery or injury
    all_of:
      - any_of:
          - {procedure: surgery, within_days: 21}
          - {condition: S00-T14, within_days: 21}
      - {manual: It was major}
  - name: radiotherapy
    any_of:
      - {procedure: radiotherapy, within_days: 14}
      - {condition: [J70.0, J70.1]}
  - {name: live vaccine, vaccine: live, within_days: 30}
  - name: immunosuppression
    any_of:
      - {condition: immunodeficiency}
      - {condition: solid_organ_transplant}
      - all_of:
          - {any_of: [{condition: transplant}, {procedure: transplant}]}
          - {manual: The graft was allogeneic}
      - {medication: corticosteroid, daily_dose: {above: 0}, within_days: 7}
      - {medication: immunosuppressant, within_days: 7}
  - name: another cancer
    all_of:
      - {another_cancer: true, except: non-melanoma skin, within_days: 1095}
      - {manual: It is progressing or was treated in that time}
  - name: CNS disease
    any_of:
      - all_of:
          - {condition: brain_metastases}
          - {manual: They are active}
      - {condition: [C79.32, C79.49]}
  - name: treated autoimmune disease
    all_of:
      - {condition: [autoimmune_disease, inflammatory_bowel_disease]}
      - {medication: [corticosteroid, immunosuppressant], within_days: 730}
      - {manual: The treatment was for this disease and not a replacement}
  - name: pneumonitis
    any_of:
      - {condition: [interstitial_lung_disease, pneumonitis], active: true}
      - all_of:
          - {condition: [interstitial_lung_disease, pneumonitis]}
          - {medication: corticosteroid}
          - {manual: The steroids were for the lung disease}
  - {name: diarrhoea, manual: Poorly controlled diarrhoea}
  - name: cardiovascular
    all_of:
      - {condition: [I20-I25, I44-I50, stroke_or_tia], within_days: 365}
      - {manual: It is clinically significant}
  - name: neuropathy
    all_of:
      - {condition: G60-G64, active: true}
      - {manual: It is of grade 2 or worse}
  - {name: HIV, infection: hiv}
  - name: hepatitis
    any_of:
      - {infection: hepatitis_b}
      - {infection: hepatitis_c, active: true}
  - {name: weight loss, observation: weight_loss, above: 20, within_days: 91}
