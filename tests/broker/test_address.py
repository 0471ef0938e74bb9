import pytest

import add_package as ap
from add_package.broker.address import Address


def test_a_url_keeps_all_of_an_address_and_a_damaged_one_is_refused():
    address = Address("::1", 7000, "p@ss:/#word", "me", 3, tls=True, pin="ab" * 32)
    assert Address.of_cluster(f" {address.url()}\n") == address
    with pytest.raises(ap.Error, match="not the key of the cluster"):
        Address.of_cluster(address.url().replace(address.key.hex(), address.key.hex()[:-2]))
    with pytest.raises(ap.Error, match="holds no cluster key"):
        ap.connect("redis://localhost")
    with pytest.raises(ap.Error, match="No cluster is running"):
        ap.connect()
