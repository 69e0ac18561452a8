# A model-written reading of the registry entry NCT06393374. No clinician has checked it.
title: Sacituzumab tirumotecan after surgery for breast cancer
include:
  - name: disease
    all_of:
      - {tumour: breast}
      - {observation: ["loinc:85337-4", "loinc:40556-3"], result: negative}
      - {observation: "loinc:85339-0", result: negative}
      - {observation: ["loinc:85319-2", "loinc:48676-1"], result: negative}
  - {name: no relapse, manual: The physician finds no relapse}
  - name: neoadjuvant drugs
    all_of:
      - {medication: pembrolizumab}
      - {medication: carboplatin}
      - {medication: [paclitaxel, docetaxel]}
      - {medication: [doxorubicin, epirubicin]}
  - {name: excision, manual: All disease was removed and the patient has recovered}
  - {name: residual disease, manual: The pathological response was not complete}  # a chart could answer
  - {name: can continue, manual: Can continue pembrolizumab}
  - {name: surgery, procedure: ["text:mastectomy", "text:lumpectomy"], within_days: 84}
  - {name: adjuvant radiotherapy, manual: Any indicated radiotherapy is complete}
  - {name: tissue, manual: Tumour tissue is available}
  - {name: contraception, manual: Agrees to contraception}
  - name: not pregnant
    not: {any_of: [{condition: pregnancy, active: true, within_days: 300}, {condition: Z39.1, within_days: 365}]}
  - {name: toxicity, manual: Earlier toxicities have resolved}
  - name: HIV
    any_of:
      - {not: {infection: hiv}}
      - {manual: It is well controlled}
  - {name: ECOG, observation: ecog, max: 1, within_days: 7}
  - name: HBV
    any_of:
      - {not: {observation: hbsag, result: positive, known: true}}
      - all_of:
          - {observation: hbv_dna, result: negative}
          - {manual: Has had antivirals for 4 weeks}  # a chart could answer
exclude:
  - name: BRCA
    all_of:
      - {variant: [BRCA1, BRCA2], known: true}
      - {manual: It is germline and olaparib is available}
  - name: neuropathy
    all_of:
      - {condition: G60-G64, active: true}
      - {manual: It is above grade 2}
  - name: eyes
    all_of:
      - {condition: [H04.12, H01.0, H02.88, H16-H18]}
      - {manual: It is severe}
  - {name: bowel disease, condition: inflammatory_bowel_disease}
  - name: cardiovascular
    any_of:
      - {condition: [myocardial_infarction, unstable_angina, stroke_or_tia], within_days: 183}
      - {observation: qtc, above: 480, unit: ms, within_days: 183}
      - all_of:
          - {condition: [heart_failure, I47-I49], active: true}
          - {manual: It is severe or uncontrolled}
  - {name: same targets, medication: [sacituzumab, datopotamab, trastuzumab_deruxtecan, "text:deruxtecan"]}
  - {name: adjuvant drugs, manual: Had a cancer drug after the surgery}  # a chart could answer
  - {name: CYP3A4, manual: Needs a strong inducer or inhibitor of CYP3A4}  # a chart could answer
  - {name: other ICI, manual: Had a checkpoint inhibitor other than neoadjuvant pembrolizumab}  # a chart could answer
  - name: recent therapy
    all_of:
      - {medication: anticancer, within_days: 28}
      - {manual: It was not the neoadjuvant chemotherapy}
  - {name: radiotherapy, procedure: radiotherapy, within_days: 21}
  - {name: radiation toxicity, manual: Cannot stop steroids for a radiation toxicity}
  - {name: live vaccine, vaccine: live, within_days: 30}
  - {name: study drug, manual: An investigational treatment within 4 weeks}  # a chart could answer
  - name: another cancer
    all_of:
      - {another_cancer: true, except: non-melanoma skin, within_days: 1826}
      - {manual: It is progressing or was treated in that time}
  - name: immunosuppression
    any_of:
      - {condition: immunodeficiency}
      - {medication: corticosteroid, daily_dose: {above: 10}, within_days: 7}
      - {medication: immunosuppressant, within_days: 7}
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
  - {name: active infection, manual: An infection that needs systemic treatment}  # a chart could answer
  - name: Kaposi or Castleman
    all_of:
      - {infection: hiv}
      - {condition: [C46, D47.Z2]}
  - name: co-infection
    all_of:
      - {infection: hepatitis_b, active: true}
      - {infection: hepatitis_c, active: true}
  - name: transplant
    any_of:
      - {condition: solid_organ_transplant}
      - all_of:
          - {any_of: [{condition: transplant}, {procedure: transplant}]}
          - {manual: The graft was allogeneic}
