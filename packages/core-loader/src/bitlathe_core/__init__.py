"""Library loading, and all that bitlathe's backends share."""
