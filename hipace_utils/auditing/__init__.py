"""Audits of users' SAEs: one at a time, in sweeps, and compared."""
