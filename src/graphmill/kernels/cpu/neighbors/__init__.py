"""Drawing neighbours by weight, by time, around excluded edges and by LABOR; numbering timed rows; walks."""
