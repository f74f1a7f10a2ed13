"""DICOM series, SEG and RTSTRUCT. pydicom parses the files, and the geometry is worked out here."""
