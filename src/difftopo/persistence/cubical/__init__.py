"""Persistence of the sublevel sets of signals, images and volumes: arrays in, pixels out."""
