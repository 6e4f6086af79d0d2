"""What both stages share: the store, question tables, data set readers and the metric."""
