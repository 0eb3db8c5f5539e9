"""The report as a web page, with each kind of site drawn before and after."""
