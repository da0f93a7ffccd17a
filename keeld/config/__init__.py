"""The operator's file: its types, how it is read, and which reading is in force."""
