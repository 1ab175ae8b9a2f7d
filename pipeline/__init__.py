"""Everything around the method: files, recordings, decisions, reports and the terminal."""

VERSION = "0.3.0"
