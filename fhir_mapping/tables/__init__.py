"""Reading of CSV, Excel and Parquet tables in the formats that users save.

    fields = [
        PATIENT_FIELD,
        Field("died", kind="flag", aliases=("death",), is_required=True),
        Field("admitted", kind="date"),
        Field("albumin", "Albumin", unit="g/dL"),
        build_feature_field("ici", "ldh"),
        *build_model_fields(model.card.features),  # also accepts `Column`s
    ]
    table = read_table(path, fields, sheet=sheet)
    table.frame  # a column for each matched field, in the field's unit; the index is the line number
    table.notes  # sentences for the report: conversions, rejected values, unused columns

A header matches a field's name, label or alias, ignoring case and punctuation. Values are converted from any
unit that follows it, and a unit that cannot be converted is an error. Errors name the line and the column,
never the value.
"""
