"""The `qgap` command line and its experiment files."""

# Prefix of the module name under which a user's agent file runs. It identifies the file's frames
# in a traceback.
USER_MODULE_PREFIX = "_qgap_"
