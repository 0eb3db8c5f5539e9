"""The ops that rules put into graphs: schema, reference and launcher."""
