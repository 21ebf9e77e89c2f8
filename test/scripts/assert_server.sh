#!/usr/bin/env bash
# Builds PostgreSQL with assertions from Debian's source package, once, and prints the
# folder that has its pg_config.  It is kept in POSTGRES_CACHE, as versions.sh's are.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cache=${POSTGRES_CACHE:-/var/tmp/prefixroute-$(id -u)}
prefix=$cache/assert
modules=(amcheck auto_explain btree_gist citext dblink file_fdw pg_stat_statements pg_trgm
	postgres_fdw test_decoding)

# The version is the one of Debian's last point release.  apt gets lists of its own for
# the source packages, so that the system's stay as they are.
fetch_source() {
	local package options
	package=postgresql-$("${PG_CONFIG:-pg_config}" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/')
	mkdir -p lists/partial
	# shellcheck disable=SC2016  # the fields are apt's
	apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
		'Label: Debian' 'Identifier: Packages' | sort -u >sources.list
	options=(-qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
		-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
	apt-get "${options[@]}" update
	apt-get "${options[@]}" source "$package"
	cd "$package"-*/
}

build() {
	local module
	fetch_source
	# With this patch, "make install" would overwrite the system's server.
	patch --reverse --strip=1 <debian/patches/50-per-version-dirs.patch
	./configure --prefix="$prefix" --enable-cassert --enable-debug --with-icu \
		--without-readline CFLAGS=-O1
	make -s -j"$(nproc)" install
	make -s -C src/test/isolation install
	for module in "${modules[@]}"; do
		make -s -j"$(nproc)" -C "contrib/$module" install
	done
	echo "${modules[*]}" >"$prefix/complete"
}

umask 022
mkdir -p "$cache"
if [ -L "$cache" ] || [ ! -O "$cache" ]; then
	echo "$cache is not yours. Name another folder with POSTGRES_CACHE." >&2
	exit 1
fi
if ! grep -qsx "${modules[*]}" "$prefix/complete"; then
	"$here/packages.sh" build postgres
	echo "Building PostgreSQL with assertions into $prefix; the log is $prefix.log." >&2
	rm -rf "$prefix.source"
	mkdir "$prefix.source"
	cd "$prefix.source"
	MAKEFLAGS='' MAKELEVEL=0 build >"$prefix.log" 2>&1
fi
echo "$prefix/bin"
