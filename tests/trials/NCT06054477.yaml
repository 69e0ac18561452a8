# A model-written reading of the registry entry NCT06054477. No clinician has checked it.
title: ALE.C04 in head and neck cancer, randomised part
include:
  - {name: consent, manual: Gives informed consent}
  - {name: adult, age: {min: 18}}
  - name: disease
    all_of:
      - {tumour: head and neck}
      - {histology: squamous}
      - {any_of: [{condition: metastases}, {disease_status: recurrent}]}
  - {name: tissue, manual: Tumour tissue is available}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - {name: ECOG, observation: ecog, max: 1, within_days: 28}
  - {name: HPV, manual: An oropharyngeal cancer has been tested for HPV}  # a chart could answer
exclude:
  - {name: early progression, manual: Progressed within 6 months of curative treatment}  # a chart could answer
  - name: radiotherapy
    all_of:
      - {procedure: radiotherapy, within_days: 14}
      - {manual: It was not palliative and to a limited field}
  - name: toxicity
    all_of:
      - {condition: [immune_toxicity, drug_induced_injury]}
      - {medication: ici}
      - {manual: It was severe and ended the treatment}
  - name: CNS disease
    any_of:
      - all_of:
          - {condition: brain_metastases}
          - {manual: They are active}
      - {condition: [C79.32, C79.49]}
  - name: skin disease
    all_of:
      - {condition: [L10, L12, L20, L40, L80, L85.3, L93, L94, M34, H10], active: true}
      - {manual: It needs drugs}
  - {name: other illness, manual: Anything that would confound the study}
  - {name: earlier PD-1, medication: [pd1, pdl1]}
