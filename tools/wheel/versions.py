"""The torches that the wheel serves."""

# For each minor version, the release that its build is compiled against.
RELEASES = {
    "2.9": "2.9.1",
    "2.10": "2.10.0",
    "2.11": "2.11.0",
    "2.12": "2.12.1",
    "2.13": "2.13.0",
    "2.14": "2.14.1",
    "2.15": "2.15.0",
    "2.16": "2.16.0",
}
