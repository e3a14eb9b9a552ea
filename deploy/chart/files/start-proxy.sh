# Runs nginx in the current directory, with the name servers of the resolv.conf that is given: nginx reads none itself.
set -eu
servers=$(awk '$1 == "nameserver" { printf "%s ", ($2 ~ /:.*:/ ? "[" $2 "]" : $2) }' "$1")
[ -e /proc/net/if_inet6 ] || without_ipv6='/listen \[::\]/d'
sed -e "s/NAME_SERVERS/$servers/" -e "${without_ipv6:-}" "$(dirname "$0")/nginx.conf" >nginx.conf
exec nginx -p "$PWD" -c nginx.conf -e stderr
