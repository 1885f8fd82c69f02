"""Predicting each sample once, and assembling volumes."""
