"""Our launches as C++, for `cpp_wrapper` and AOTInductor. The result needs neither this package nor the DSL."""
