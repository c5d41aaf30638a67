"""The paper's analysis as computations: gaps, regret bounds, and the two defects of AMB."""
