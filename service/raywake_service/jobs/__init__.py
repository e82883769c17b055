"""Jobs on a cluster, through the Ray Jobs API."""
