"""The database side at run time: loading what is stored, and writing the audit."""
