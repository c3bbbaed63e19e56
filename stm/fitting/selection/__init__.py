"""`stm.select_mixture`: the number of components and their structure, by an information criterion."""
