"""Import and export of MDPs: npz and CSV files, and Gymnasium environments."""
