package mem

// orderStores makes other cores see the stores before it ahead of those after it.
// An atomic operation on some other word would not: its release and acquire order
// nothing against each other's far sides.
func orderStores()
