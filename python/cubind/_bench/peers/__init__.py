"""What users would pick instead. A suite imports these only when it builds one, so none is a dependency."""
