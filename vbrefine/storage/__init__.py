"""The file format: serialisation by tag, netCDF encoding, atomic writes and locks."""
