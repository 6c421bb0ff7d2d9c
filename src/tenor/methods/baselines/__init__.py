"""The methods that the papers compare against."""
