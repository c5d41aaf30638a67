"""Agents that update Q-values after each visit. All are step agents."""
