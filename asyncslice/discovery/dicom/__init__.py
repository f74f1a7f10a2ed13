"""Patients from a tree of DICOM files, whose headers say what belongs together."""
