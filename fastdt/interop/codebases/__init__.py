"""One importer for each foreign codebase. An importer only translates into the spec."""
