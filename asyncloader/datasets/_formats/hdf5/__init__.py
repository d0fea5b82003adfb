"""HDF5 files: rows of datasets, and calibration data."""
