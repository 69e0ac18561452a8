# A model-written reading of the registry entry NCT05883644. No clinician has checked it.
title: Durvalumab and tremelimumab in liver cancer
include:
  - name: disease
    all_of:
      - {tumour: hepatobiliary}
      - {histology: hepatocellular}
  - name: untreated
    any_of:
      - {not: {medication: [chemotherapy, targeted, ici]}}
      - {manual: That treatment was for another cancer}
  - {name: life expectancy, manual: Expected to live 12 weeks}
  - {name: measurable, manual: Measurable disease by RECIST 1.1}
  - {name: no local therapy, manual: Surgery and locoregional therapy are not possible}
  - {name: BCLC, manual: BCLC stage B or C}  # a chart could answer
  - {name: Child-Pugh, manual: An allowed combination of Child-Pugh class; ECOG; portal thrombosis}  # a chart could answer
  - name: HBV treated
    any_of:
      - {not: {infection: hepatitis_b}}
      - {medication: ["text:entecavir", "text:tenofovir", "text:lamivudine", "text:adefovir"]}
  - name: HCV confirmed
    any_of:
      - {not: {condition: hepatitis_c}}
      - {observation: hcv_rna, result: positive}
      - {observation: anti_hcv, result: positive}
  - {name: organ function, manual: Adequate organ function (the registry gives no limits)}
  - name: pregnancy test
    any_of:
      - {sex: male}
      - {observation: pregnancy_test, result: negative, within_days: 28}
      - {manual: She cannot bear children}
  - {name: birth control, manual: A woman is sterile or uses birth control}
  - {name: contraception, manual: Agrees to contraception}
  - {name: weight, observation: weight, above: 30, unit: kg, within_days: 28}
exclude:
  - {name: other illness, manual: An illness or graft that makes it unwise to join}
  - {name: swallowing, manual: Refractory vomiting or serious gut disease}
  - name: heart
    any_of:
      - {condition: unstable_angina}
      - all_of:
          - {condition: [heart_failure, I47-I49]}
          - {manual: It is symptomatic or uncontrolled}
  - {name: another cancer, another_cancer: true, except: non-melanoma skin, within_days: 730}
  - {name: toxicity, manual: A toxicity above grade 1 persists}
  - {name: autoimmune disease, condition: [autoimmune_disease, inflammatory_bowel_disease]}
  - name: immunodeficiency
    all_of:
      - {condition: immunodeficiency}
      - {manual: It is primary}
  - {name: meninges, condition: [C79.32, C79.49]}
  - name: encephalopathy
    any_of:
      - {condition: K76.82, within_days: 183}
      - all_of:
          - {medication: ["text:lactulose", "text:rifaximin"], active: true}
          - {manual: It is for encephalopathy}
  - name: gut bleeding
    any_of:
      - {condition: [I85.01, I85.11, K92.0, K92.1, K92.2], within_days: 183}
      - {condition: [K25.0, K25.4, K26.0, K26.4], within_days: 183}
  - {name: portal vein, manual: Acute thrombosis of the main portal vein}
  - {name: brain or cord, condition: [brain_metastases, G95.2]}
  - {name: subtype, manual: Fibrolamellar or sarcomatoid or mixed histology}  # a chart could answer
  - name: ascites
    all_of:
      - {condition: R18, active: true}
      - {manual: It is clinically meaningful}
  - name: co-infection
    all_of:
      - {infection: hepatitis_b}
      - {any_of: [{infection: hepatitis_c}, {condition: [B16.0, B16.1, B17.0, B18.0]}]}
  - name: HIV or tuberculosis
    any_of:
      - {infection: hiv}
      - {infection: tuberculosis, active: true}
  - {name: QT drugs, manual: Takes a drug that can cause torsades de pointes}  # a chart could answer
  - {name: immunotherapy, medication: [ici, other_immunotherapy, car_t, t_cell_engager]}
  - name: immunosuppression
    any_of:
      - {medication: corticosteroid, daily_dose: {above: 0}, within_days: 14}
      - {medication: immunosuppressant, within_days: 14}
  - {name: live vaccine, vaccine: live, within_days: 30}
  - name: surgery or injury
    all_of:
      - any_of:
          - {procedure: surgery, within_days: 28}
          - {condition: S00-T14, within_days: 28}
      - {manual: It was major}
