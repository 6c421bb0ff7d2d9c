"""Controls, steers, the method protocol, storage, and access to models and users' files."""
