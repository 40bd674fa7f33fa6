"""Files that hepunfold writes: saved objects, tables, HEPData submissions and the report."""
