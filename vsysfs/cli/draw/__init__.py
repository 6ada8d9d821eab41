"""Devices as tables, trees and pictures."""
