# A model-written reading of the registry entry NCT05544929. No clinician has checked it.
title: KFA115 and pembrolizumab in selected cancers
include:
  - name: cohort
    any_of:  # a chart could answer
      - all_of:
          - {tumour: non-small-cell lung}
          - {observation: pd_l1_tps, min: 1}
          - {medication: [pd1, pdl1]}
          - {disease_status: progressing}
          - {manual: Had 4 months of benefit; had platinum or could not}
      - all_of:
          - {tumour: renal}
          - {medication: [pd1, pdl1]}
          - {medication: [vegf_tki, bevacizumab]}
          - {disease_status: progressing}
          - {manual: The histology is clear cell}
      - all_of:
          - {tumour: melanoma}
          - {medication: [pd1, pdl1]}
          - {disease_status: progressing}
          - {any_of: [{not: {variant: BRAF, change: V600}}, {medication: [dabrafenib, vemurafenib, encorafenib]}]}
      - all_of:
          - {tumour: ovarian}
          - {not: {medication: [pd1, pdl1]}}
          - {lines_of_therapy: {min: 1}}
          - {manual: It is high-grade serous and resistant to platinum}
      - all_of:
          - {tumour: head and neck}
          - {condition: C11}
          - {any_of: [{stage: {min: IV}}, {disease_status: recurrent}]}
          - {manual: It is non-keratinising}
      - all_of:
          - {tumour: [anal, thymic, oesophageal, gastric, mesothelioma, head and neck]}
          - {stage: {min: III}}
          - {manual: It is unresectable and fits an open arm}
      - all_of:
          - {tumour: colorectal}
          - {stage: {min: III}}
          - {any_of: [{observation: msi, result: positive}, {observation: mmr, result: positive}]}
      - all_of:
          - {tumour: breast}
          - {observation: pd_l1_cps, min: 1}
          - {medication: chemotherapy}
          - {manual: It is triple negative; had the available targeted drugs}
exclude:
  - {name: heart, manual: Significant heart disease}
  - {name: QT drugs, manual: Needs a drug that prolongs the QT interval}  # a chart could answer
  - {name: allergy, allergy: [ici, "text:mab"], severe: true}
  - name: autoimmune disease
    any_of:
      - all_of:
          - {condition: [systemic_autoimmunity, neurological_autoimmunity, inflammatory_bowel_disease, myasthenia]}
          - {manual: It is not mild psoriasis and may recur}
  - name: pneumonitis
    any_of:
      - {condition: [interstitial_lung_disease, pneumonitis], active: true}
      - all_of:
          - {condition: [interstitial_lung_disease, pneumonitis]}
          - {medication: corticosteroid}
          - {manual: The steroids were for the lung disease}
  - name: stopped for toxicity
    all_of:
      - {condition: [immune_toxicity, drug_induced_injury]}
      - {medication: [pd1, pdl1]}
      - {manual: It ended the treatment}
  - name: neuropathy
    all_of:
      - {condition: G60-G64, active: true}
      - {manual: It limits daily activities}
