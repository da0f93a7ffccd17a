"""The commands `keeld` and `keelctl`."""
