"""`fedpace advise`: searching for the settings that train best on given data and devices."""
