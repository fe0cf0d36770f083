"""Times each feature through each interface, with and without Semel, from one caller."""
