"""The file types that our format and other tools' formats are built from."""
