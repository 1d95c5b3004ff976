"""A trained run: its tasks, detectors, calibration, decision rules and checkpoint."""
