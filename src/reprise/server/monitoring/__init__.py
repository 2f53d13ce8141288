"""What an operator watches: metrics, the dashboard and the periodic log line."""
