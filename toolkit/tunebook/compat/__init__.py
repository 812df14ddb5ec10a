"""Other tools' configs, and the formats that earlier releases stored."""
